openapi: 3.1.0
info:
  title: analyst-stream
  version: 0.5.0
  description: >-
    A data analyst that streams its work as server-sent events. Later releases only add routes, events, fields and
    codes, so ignore those that you do not know. A set that can grow is a plain string here, and its examples are all
    of today's values. A method that a route does not take gets a 405 Refusal.
servers:
  - url: http://localhost:8000
security:
  - token: []
  - {}

paths:
  /chat:
    post:
      operationId: chat
      summary: Run one turn
      description: Also at /chat/.
      parameters:
        - name: Idempotency-Key
          in: header
          description: >-
            The turn goes on if its client leaves, and a request with the same key and fields joins it. The key holds
            on every replica and across a restart, while its turn runs and for ANALYST_KEY_SECONDS after its ending.
            Double quotes round it are dropped.
          schema: {type: string, minLength: 1, maxLength: 255}
      requestBody:
        required: true
        description: Read as JSON whatever its Content-Type. At most 1 MiB.
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Question"}
      responses:
        "200":
          description: >-
            With stream false, the complete event alone. Otherwise a stream of frames, each `data: ` and one Event,
            that ends with exactly one complete or one error. Frames that begin with a colon are keep-alives.
          content:
            # First, because some generators read only the first.
            application/json:
              schema: {$ref: "#/components/schemas/Complete"}
            text/event-stream:
              schema: {type: string}
              x-itemSchema: {$ref: "#/components/schemas/Event"}
        "202":
          description: With detach true and stream false, the turn has begun.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/SessionStart"}
        "400": {$ref: "#/components/responses/Refusal"}
        "401": {$ref: "#/components/responses/Refusal"}
        "403": {$ref: "#/components/responses/Refusal"}
        "404": {$ref: "#/components/responses/Refusal"}
        "408": {$ref: "#/components/responses/Refusal"}
        "409": {$ref: "#/components/responses/Refusal"}
        "413": {$ref: "#/components/responses/Refusal"}
        "422": {$ref: "#/components/responses/Refusal"}
        "424":
          description: >-
            With stream false, the turn began and then failed, or was stopped or interrupted. The code is bad_schema
            if it was the model API that refused output_schema.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Error"}
        "503":
          description: No slot came free or, with stream false, the turn failed before it began.
          headers:
            Retry-After:
              schema: {type: integer}
          content:
            application/json:
              schema:
                anyOf:
                  - $ref: "#/components/schemas/Refusal"
                  - $ref: "#/components/schemas/Error"

  /sessions:
    get:
      operationId: listSessions
      summary: List the conversations
      parameters:
        - {name: limit, in: query, schema: {type: integer, minimum: 0, maximum: 500, default: 50}}
        - {name: offset, in: query, schema: {type: integer, minimum: 0, default: 0}}
      responses:
        "200":
          description: Newest first.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Sessions"}
        "401": {$ref: "#/components/responses/Refusal"}
        "403": {$ref: "#/components/responses/Refusal"}
        "422": {$ref: "#/components/responses/Refusal"}

  /sessions/{id}:
    parameters:
      - $ref: "#/components/parameters/SessionId"
    get:
      operationId: readSession
      summary: Read a conversation back
      responses:
        "200":
          description: Its state and its stored history.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Session"}
        "401": {$ref: "#/components/responses/Refusal"}
        "403": {$ref: "#/components/responses/Refusal"}
        "404": {$ref: "#/components/responses/Refusal"}
    delete:
      operationId: deleteSession
      summary: Delete a conversation, but not its files
      responses:
        "204": {description: Deleted.}
        "401": {$ref: "#/components/responses/Refusal"}
        "403": {$ref: "#/components/responses/Refusal"}
        "404": {$ref: "#/components/responses/Refusal"}
        "409": {$ref: "#/components/responses/Refusal"}
        "503": {$ref: "#/components/responses/Refusal"}
        "507": {$ref: "#/components/responses/Refusal"}

  /sessions/{id}/events:
    parameters:
      - $ref: "#/components/parameters/SessionId"
    get:
      operationId: rejoin
      summary: Read the latest turn, from its first event to its ending
      parameters:
        - {name: Last-Event-ID, in: header, description: Resume after that event., schema: {type: string}}
      responses:
        "200":
          description: The frames of POST /chat, each with an id line first.
          content:
            text/event-stream:
              schema: {type: string}
              x-itemSchema: {$ref: "#/components/schemas/Event"}
        "204": {description: Last-Event-ID is the ending's.}
        "401": {$ref: "#/components/responses/Refusal"}
        "403": {$ref: "#/components/responses/Refusal"}
        "404": {$ref: "#/components/responses/Refusal"}

  /sessions/{id}/stop:
    parameters:
      - $ref: "#/components/parameters/SessionId"
    post:
      operationId: stop
      summary: Stop the running turn
      description: If the turn has not ended in 10 s, the response is 503 busy, and the stop stands.
      responses:
        "200":
          description: The ending that its readers get, which is complete if the turn had just finished.
          content:
            application/json:
              schema:
                oneOf:
                  - $ref: "#/components/schemas/Error"
                  - $ref: "#/components/schemas/Complete"
        "401": {$ref: "#/components/responses/Refusal"}
        "403": {$ref: "#/components/responses/Refusal"}
        "404": {$ref: "#/components/responses/Refusal"}
        "409": {$ref: "#/components/responses/Refusal"}
        "503": {$ref: "#/components/responses/Refusal"}
        "507": {$ref: "#/components/responses/Refusal"}

  /files:
    get:
      operationId: listFiles
      summary: List the workspace
      description: Also at /files/.
      parameters:
        - {name: prefix, in: query, description: Only the paths that start with this., schema: {type: string}}
      responses:
        "200":
          description: Every file that can be downloaded, sorted by path.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Files"}
        "401": {$ref: "#/components/responses/Refusal"}
        "403": {$ref: "#/components/responses/Refusal"}
        "503": {$ref: "#/components/responses/Refusal"}

  /files/{path}:
    parameters:
      - name: path
        in: path
        required: true
        description: Relative to the workspace. Its slashes may be sent as %2F. No part of it may begin with a dot.
        schema: {type: string}
      - {name: If-Match, in: header, schema: {type: string}}
      - {name: If-None-Match, in: header, schema: {type: string}}
      - {name: If-Unmodified-Since, in: header, description: An HTTP date., schema: {type: string}}
    get:
      operationId: downloadFile
      summary: Download a file
      parameters:
        - {name: If-Modified-Since, in: header, description: An HTTP date., schema: {type: string}}
      responses:
        "200": {$ref: "#/components/responses/Bytes"}
        "206": {$ref: "#/components/responses/Bytes"}
        "304": {description: Unchanged according to If-None-Match or If-Modified-Since.}
        "400": {description: A malformed Range.}
        "401": {$ref: "#/components/responses/Refusal"}
        "403": {$ref: "#/components/responses/Refusal"}
        "404": {$ref: "#/components/responses/Refusal"}
        "412": {$ref: "#/components/responses/Refusal"}
        "416": {description: A Range beyond the file.}
        "503": {$ref: "#/components/responses/Refusal"}
    put:
      operationId: uploadFile
      summary: Upload a file
      requestBody:
        required: true
        description: >-
          All of the file's bytes, as they are to be stored. A Content-Range gets 400. A form gets 415, and so does a
          Content-Encoding, unless it is identity, or gzip for a name that ends in .gz.
        content:
          application/octet-stream:
            schema: {type: string, format: binary}
      responses:
        "201": {description: Created. ETag names the new version.}
        "204": {description: Replaced. ETag names the new version.}
        "400": {$ref: "#/components/responses/Refusal"}
        "401": {$ref: "#/components/responses/Refusal"}
        "403": {$ref: "#/components/responses/Refusal"}
        "408": {$ref: "#/components/responses/Refusal"}
        "409": {$ref: "#/components/responses/Refusal"}
        "412": {$ref: "#/components/responses/Refusal"}
        "413": {$ref: "#/components/responses/Refusal"}
        "415": {$ref: "#/components/responses/Refusal"}
        "422": {$ref: "#/components/responses/Refusal"}
        "503": {$ref: "#/components/responses/Refusal"}
        "507": {$ref: "#/components/responses/Refusal"}
    delete:
      operationId: deleteFile
      summary: Delete a file or a folder
      parameters:
        - {name: recursive, in: query, description: A folder needs this., schema: {type: boolean, default: false}}
      responses:
        "204": {description: Deleted.}
        "401": {$ref: "#/components/responses/Refusal"}
        "403": {$ref: "#/components/responses/Refusal"}
        "404": {$ref: "#/components/responses/Refusal"}
        "409": {$ref: "#/components/responses/Refusal"}
        "412": {$ref: "#/components/responses/Refusal"}
        "422": {$ref: "#/components/responses/Refusal"}
        "503": {$ref: "#/components/responses/Refusal"}

  /healthz:
    get:
      operationId: health
      summary: The server's state
      security: []
      responses:
        "200": {$ref: "#/components/responses/Health"}
        "503": {$ref: "#/components/responses/Health"}

  /:
    get:
      operationId: usage
      summary: A few lines of usage
      responses:
        "200":
          description: Usage, with a curl command to paste.
          content:
            text/plain:
              schema: {type: string}
        "401": {$ref: "#/components/responses/Refusal"}
        "403": {$ref: "#/components/responses/Refusal"}

components:
  securitySchemes:
    token: {type: http, scheme: bearer, description: The server's ANALYST_TOKEN if it has one.}

  parameters:
    SessionId: {name: id, in: path, required: true, schema: {type: string, format: uuid}}

  responses:
    Refusal:
      description: The request was turned away. The message names the cause and the cure.
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Refusal"}
    Bytes:
      description: The file, or the range asked for. Its Content-Type follows its name.
      headers:
        ETag:
          schema: {type: string}
      content:
        application/octet-stream:
          schema: {type: string, format: binary}
        "*/*":
          schema: {type: string, format: binary}
    Health:
      description: 503 when there is a problem.
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Health"}

  schemas:
    Question:
      description: It needs a message, or approve with a session_id.
      type: object
      required: [stream]
      additionalProperties: false
      properties:
        message: {type: [string, "null"], minLength: 1, description: Not blank.}
        session_id: {type: [string, "null"], format: uuid, description: Continues that conversation.}
        stream:
          type: boolean
          description: >-
            False gives the ending alone, as JSON. The server takes an absent or null one as true. It is required
            here so that a generated client, which reads JSON, does not pay for a stream that it cannot parse.
        detach: {type: [boolean, "null"], description: "If true, the turn goes on if its client leaves."}
        mode:
          oneOf:
            - $ref: "#/components/schemas/Mode"
            - type: "null"
          description: For this turn. The default is auto, or approve while an approval is pending.
        approve: {type: [string, "null"], description: A yes to the pending approval_id. In place of message.}
        output_schema:
          type: [object, "null"]
          additionalProperties: true
          description: A JSON Schema of an object. At most 64 KB.
        max_budget_usd: {type: [number, "null"], exclusiveMinimum: 0, description: At most the server's own.}
    Mode: {type: string, enum: [auto, approve, plan]}

    Event:
      anyOf:
        - $ref: "#/components/schemas/SessionStart"
        - $ref: "#/components/schemas/TextDelta"
        - $ref: "#/components/schemas/ThinkingDelta"
        - $ref: "#/components/schemas/ToolUseStart"
        - $ref: "#/components/schemas/ToolResult"
        - $ref: "#/components/schemas/Retry"
        - $ref: "#/components/schemas/Compacting"
        - $ref: "#/components/schemas/ArtifactUpdate"
        - $ref: "#/components/schemas/ArtifactRemoved"
        - $ref: "#/components/schemas/ApprovalRequest"
        - $ref: "#/components/schemas/PlanProposed"
        - $ref: "#/components/schemas/Complete"
        - $ref: "#/components/schemas/Error"
        - $ref: "#/components/schemas/LaterEvent"
    LaterEvent:
      description: An event that a later release adds. Ignore it.
      # With no properties, so that TypeScript still tells the known events apart by their type.
      type: object
      required: [type]
    SessionStart:
      description: The turn began. Once, first.
      type: object
      required: [type, session_id]
      properties:
        type: {const: session_start}
        session_id: {type: string, format: uuid}
    TextDelta:
      description: The next piece of prose.
      type: object
      required: [type, text]
      properties:
        type: {const: text_delta}
        text: {type: string}
    ThinkingDelta:
      description: A piece of the model's thinking. A retry may repeat it.
      type: object
      required: [type, text]
      properties:
        type: {const: thinking_delta}
        text: {type: string}
    ToolUseStart:
      description: A tool was called.
      type: object
      required: [type, tool_id, tool_name, tool_input]
      properties:
        type: {const: tool_use_start}
        tool_id: {type: string}
        tool_name: {type: string}
        tool_input:
          type: object
          additionalProperties: true
          description: Long strings in it are clipped in a stream and whole in history.
    ToolResult:
      description: A tool came back.
      type: object
      required: [type, tool_id, content, is_error]
      properties:
        type: {const: tool_result}
        tool_id: {type: string}
        content: {type: string, description: Clipped to 2000 characters and a note.}
        is_error: {type: boolean}
        tail: {type: string, description: The last 500 characters if content is clipped.}
    Retry:
      description: The model call is tried again.
      type: object
      required: [type, attempt, delay_ms, reason, discard_text]
      properties:
        type: {const: retry}
        attempt: {type: integer, minimum: 1}
        delay_ms: {type: integer, minimum: 0}
        reason: {type: string}
        discard_text: {type: string, description: Remove this from the end of the prose.}
    ArtifactUpdate:
      description: A workspace file appeared or changed.
      type: object
      required: [type, path, kind, size]
      properties:
        type: {const: artifact_update}
        path: {type: string}
        kind: {type: string, examples: [image, markdown, file]}
        size: {type: integer, minimum: 0}
    ArtifactRemoved:
      description: A workspace file that was there is gone.
      type: object
      required: [type, path]
      properties:
        type: {const: artifact_removed}
        path: {type: string}
    Compacting:
      description: The engine is summarising a long conversation, so a pause follows.
      type: object
      required: [type]
      properties:
        type: {const: compacting}
    ApprovalRequest:
      description: This call has not run, and waits for a person. Just before complete.
      type: object
      required: [type, approval_id, tool_id, tool_name, tool_input]
      properties:
        type: {const: approval_request}
        approval_id: {type: string}
        tool_id: {type: string}
        tool_name: {type: string}
        tool_input: {type: object, additionalProperties: true, description: Whole.}
    Approval:
      description: The pending approval_request.
      type: object
      required: [approval_id, tool_id, tool_name, tool_input]
      properties:
        approval_id: {type: string}
        tool_id: {type: string}
        tool_name: {type: string}
        tool_input: {type: object, additionalProperties: true}
    PlanProposed:
      description: The plan, which is also the reply. Just before complete.
      type: object
      required: [type, plan_id, markdown]
      properties:
        type: {const: plan_proposed}
        plan_id: {type: string}
        markdown: {type: string}
    UserMessage:
      description: A question as it was sent. Only history has these.
      type: object
      required: [type, text]
      properties:
        type: {const: user_message}
        text: {type: string}
    Complete:
      description: The turn succeeded. The figures are this turn's alone.
      type: object
      required: [type, session_id, reply, files, usage, total_cost_usd, duration_ms]
      properties:
        type: {const: complete}
        session_id: {type: string, format: uuid}
        reply: {type: string}
        files: {type: array, items: {type: string}}
        usage:
          type: object
          required: [input_tokens, output_tokens, cache_creation_input_tokens, cache_read_input_tokens]
          properties:
            input_tokens: {type: integer}
            output_tokens: {type: integer}
            cache_creation_input_tokens: {type: integer}
            cache_read_input_tokens: {type: integer}
        total_cost_usd: {type: number, minimum: 0}
        duration_ms: {type: integer, minimum: 0}
        approval: {$ref: "#/components/schemas/Approval"}
        output: {type: object, additionalProperties: true, description: Valid against output_schema.}
    Error:
      description: The turn failed. It has a session_id if it had begun.
      type: object
      required: [type, code, message]
      properties:
        type: {const: error}
        code:
          type: string
          examples: [workspace_missing, model_auth, model_unavailable, model_error, max_steps, max_budget, timeout,
                     engine_failed, shutting_down, stopped, too_large, bad_schema, bad_output, disk_full, client_left,
                     busy, stale_approval, interrupted, no_answer]
        message: {type: string}
        session_id: {type: string, format: uuid}
        files: {type: array, items: {type: string}}
        total_cost_usd: {type: number, minimum: 0}

    Refusal:
      type: object
      required: [type, code, message]
      properties:
        type: {const: error}
        code:
          type: string
          examples: [bad_json, unauthorized, forbidden, not_found, bad_method, session_busy, too_large, bad_upload,
                     invalid, internal_error, busy, shutting_down, workspace_missing, disk_full, timeout, not_running,
                     stale_approval, changed, bad_schema]
        message: {type: string}
    Sessions:
      type: object
      required: [sessions]
      properties:
        sessions:
          type: array
          items:
            type: object
            required: [session_id, title, updated, running]
            properties:
              session_id: {type: string, format: uuid}
              title: {type: string, description: The start of the first question.}
              updated: {type: string, format: date-time}
              running: {type: boolean}
    Session:
      type: object
      required: [session_id, running, approval, files, events, turns]
      properties:
        session_id: {type: string, format: uuid}
        running: {type: boolean}
        approval:
          oneOf:
            - $ref: "#/components/schemas/Approval"
            - type: "null"
        files: {type: array, items: {type: string}, description: Those in its folder.}
        events:
          type: array
          items:
            oneOf:
              - $ref: "#/components/schemas/UserMessage"
              - $ref: "#/components/schemas/TextDelta"
              - $ref: "#/components/schemas/ToolUseStart"
              - $ref: "#/components/schemas/ToolResult"
        turns:
          description: Oldest first. Those that a release before 0.3.0 ran are in events alone.
          type: array
          items: {$ref: "#/components/schemas/Turn"}
    Turn:
      type: object
      required: [message, mode, began, first_event, ending]
      properties:
        message: {type: [string, "null"], description: "As it was sent, or null for a yes."}
        mode: {type: string, examples: [auto, approve, plan], description: The one that applied.}
        began: {type: string, format: date-time}
        first_event:
          type: integer
          minimum: 0
          description: Where the turn starts in events. It goes on to the next turn's start.
        ending:
          description: The event that ended its stream, or null while it runs.
          oneOf:
            - $ref: "#/components/schemas/Complete"
            - $ref: "#/components/schemas/Error"
            - type: "null"
    Files:
      type: object
      required: [files]
      properties:
        files:
          type: array
          items:
            type: object
            required: [path, size, modified]
            properties:
              path: {type: string}
              size: {type: integer, minimum: 0}
              modified: {type: string, format: date-time}
    Health:
      type: object
      required: [version, problem, running, waiting, idle, sandbox, confinement]
      properties:
        version: {type: string}
        problem: {type: [string, "null"]}
        running: {type: integer}
        waiting: {type: integer}
        idle: {type: integer}
        sandbox: {type: boolean}
        confinement:
          type: [string, "null"]
          examples: [bubblewrap, landlock, seatbelt, null]
          description: What confines commands, or null if nothing does.
