openapi: 3.1.0
info:
  title: analyst-stream
  version: 0.6.0
  description: >-
    A data analyst that streams its work as server-sent events. Later releases only add routes, events, fields and
    codes, so ignore any that you do not know. A field whose set of values can grow is a plain string here, and its
    examples list all of today's values. A method that a route does not take gets a Refusal with status 405.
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
      description: The path /chat/ works too.
      parameters:
        - name: Idempotency-Key
          in: header
          description: >-
            Makes a retry safe. The turn goes on if its client leaves, and a later request with the same key and
            fields joins that turn. The key holds while the turn runs and for ANALYST_KEY_SECONDS afterwards, on every
            replica and across a restart. Double quotes around the key are ignored.
          schema: {type: string, minLength: 1, maxLength: 255}
      requestBody:
        required: true
        description: The body is read as JSON, whatever its Content-Type. It can be at most 1 MiB.
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Question"}
      responses:
        "200":
          description: >-
            If stream is false, the body is the complete event. Otherwise it is a stream of frames, each of which is
            `data: ` and one Event. The stream ends with exactly one complete or one error. A frame that begins with
            a colon is a keep-alive.
          content:
            # First, because some generators read only the first.
            application/json:
              schema: {$ref: "#/components/schemas/Complete"}
            text/event-stream:
              schema: {type: string}
              x-itemSchema: {$ref: "#/components/schemas/Event"}
        "202":
          description: The turn has begun. This is the response when detach is true and stream is false.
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
            The turn failed after it began, or was stopped or interrupted. Only a request whose stream is false gets
            this status. If the model API refused output_schema, the code is bad_schema.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Error"}
        "503":
          description: The server is busy or stopping. If stream is false, the turn may also have failed before it began.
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
          description: The conversations, newest first.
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
          description: The conversation's state and its stored history.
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
        - {name: Last-Event-ID, in: header, description: Resume after the event with this id., schema: {type: string}}
      responses:
        "200":
          description: The same frames as POST /chat sends, but each begins with an id line.
          content:
            text/event-stream:
              schema: {type: string}
              x-itemSchema: {$ref: "#/components/schemas/Event"}
        "204": {description: Last-Event-ID names the turn's ending. There is nothing more to read.}
        "401": {$ref: "#/components/responses/Refusal"}
        "403": {$ref: "#/components/responses/Refusal"}
        "404": {$ref: "#/components/responses/Refusal"}

  /sessions/{id}/stop:
    parameters:
      - $ref: "#/components/parameters/SessionId"
    post:
      operationId: stop
      summary: Stop the running turn
      description: If the turn has not ended in 10 s, the response is 503 busy, and the stop takes effect later.
      responses:
        "200":
          description: The turn's ending. It is complete if the turn finished just before the stop.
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
      description: The path /files/ works too.
      parameters:
        - {name: prefix, in: query, description: List only the paths that start with this., schema: {type: string}}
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
        description: The path in the workspace. Its slashes may be sent as %2F. No part of it may begin with a dot.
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
        "304": {description: The file is unchanged according to If-None-Match or If-Modified-Since.}
        "400": {description: The Range header is malformed.}
        "401": {$ref: "#/components/responses/Refusal"}
        "403": {$ref: "#/components/responses/Refusal"}
        "404": {$ref: "#/components/responses/Refusal"}
        "412": {$ref: "#/components/responses/Refusal"}
        "416": {description: The Range lies beyond the end of the file.}
        "503": {$ref: "#/components/responses/Refusal"}
    put:
      operationId: uploadFile
      summary: Upload a file
      requestBody:
        required: true
        description: >-
          All of the file's bytes, as they are to be stored. A Content-Range gets 400, and a form gets 415. A
          Content-Encoding also gets 415, unless it is identity, or is gzip and the name ends in .gz.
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
        - name: recursive
          in: query
          description: Must be true to delete a folder.
          schema: {type: boolean, default: false}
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
      description: The server's state. The status is 503 when there is a problem.
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Health"}

  schemas:
    Question:
      description: Send either message, or approve together with session_id.
      type: object
      required: [stream]
      additionalProperties: false
      properties:
        message: {type: [string, "null"], minLength: 1, description: The question. It may not be blank.}
        session_id: {type: [string, "null"], format: uuid, description: The conversation to continue.}
        stream:
          type: boolean
          description: >-
            If false, the response is only the turn's ending, as JSON. The server treats an absent or null value as
            true. The field is required here so that a generated client, which reads JSON, does not pay for a stream
            that it cannot parse.
        detach: {type: [boolean, "null"], description: "If true, the turn goes on if its client leaves."}
        mode:
          oneOf:
            - $ref: "#/components/schemas/Mode"
            - type: "null"
          description: The mode of this turn. The default is auto, or approve while an approval is pending.
        approve: {type: [string, "null"], description: Send the pending approval_id here to say yes.}
        output_schema:
          type: [object, "null"]
          additionalProperties: true
          description: A JSON Schema that the turn's output must fit. It describes an object, in at most 64 KB.
        max_budget_usd:
          type: [number, "null"]
          exclusiveMinimum: 0
          description: This turn's budget. It can be at most the server's ANALYST_MAX_BUDGET_USD.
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
      description: The turn began. This event comes once, first.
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
          description: The call's input. Its long strings are clipped in a stream, but not in the history.
    ToolResult:
      description: A tool returned.
      type: object
      required: [type, tool_id, content, is_error]
      properties:
        type: {const: tool_result}
        tool_id: {type: string}
        content: {type: string, description: The result. Past 2000 characters it is clipped and ends with a note.}
        is_error: {type: boolean}
        tail: {type: string, description: The result's last 500 characters. Present only if content is clipped.}
    Retry:
      description: A call to the model failed, and is being tried again.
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
      description: This call has not run, and waits for a person's approval. The complete event comes next.
      type: object
      required: [type, approval_id, tool_id, tool_name, tool_input]
      properties:
        type: {const: approval_request}
        approval_id: {type: string}
        tool_id: {type: string}
        tool_name: {type: string}
        tool_input: {type: object, additionalProperties: true, description: The call's input. It is not clipped.}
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
      description: The model's plan, which is also the reply. The complete event comes next.
      type: object
      required: [type, plan_id, markdown]
      properties:
        type: {const: plan_proposed}
        plan_id: {type: string}
        markdown: {type: string}
    UserMessage:
      description: A question as it was sent. This event appears only in the history.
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
        output: {type: object, additionalProperties: true, description: The output that fits output_schema.}
    Error:
      description: The turn failed. The event has a session_id if the turn had begun.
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
        files: {type: array, items: {type: string}, description: The files in the conversation's folder.}
        events:
          type: array
          items:
            oneOf:
              - $ref: "#/components/schemas/UserMessage"
              - $ref: "#/components/schemas/TextDelta"
              - $ref: "#/components/schemas/ToolUseStart"
              - $ref: "#/components/schemas/ToolResult"
        turns:
          description: The turns, oldest first. Turns that a release before 0.3.0 ran appear only in events.
          type: array
          items: {$ref: "#/components/schemas/Turn"}
    Turn:
      type: object
      required: [message, mode, began, first_event, ending]
      properties:
        message: {type: [string, "null"], description: "The question as it was sent, or null for a yes to an approval."}
        mode: {type: string, examples: [auto, approve, plan], description: The mode that applied.}
        began: {type: string, format: date-time}
        first_event:
          type: integer
          minimum: 0
          description: The index in events where the turn starts. Its events run up to the next turn's start.
        ending:
          description: The event that ended the turn, or null while the turn runs.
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
          description: The sandbox that commands run in, or null if there is none.
