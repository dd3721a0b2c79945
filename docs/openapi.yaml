openapi: 3.1.0
info:
  title: analyst-stream
  version: 0.1.0
  description: >-
    A data analyst that streams its work as server-sent events. Later releases only add routes, events, fields and
    codes, so ignore those that you do not know. A method that a route does not take gets a 405 Refusal.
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
      requestBody:
        required: true
        description: Read as JSON whatever its Content-Type. At most 1 MiB.
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Question"}
      responses:
        "200":
          description: >-
            A stream of frames, each `data: ` and one Event, that ends with exactly one complete or one error.
            Frames that begin with a colon are keep-alives. With stream false, the complete event alone.
          content:
            text/event-stream:
              schema: {$ref: "#/components/schemas/Event"}
            application/json:
              schema: {$ref: "#/components/schemas/Complete"}
        "400": {$ref: "#/components/responses/Refusal"}
        "401": {$ref: "#/components/responses/Refusal"}
        "403": {$ref: "#/components/responses/Refusal"}
        "404": {$ref: "#/components/responses/Refusal"}
        "409": {$ref: "#/components/responses/Refusal"}
        "413": {$ref: "#/components/responses/Refusal"}
        "422": {$ref: "#/components/responses/Refusal"}
        "424":
          description: With stream false, the turn began and then failed.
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

  /files:
    get:
      operationId: listFiles
      summary: List the workspace
      description: Also at /files/.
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
        description: Relative to the workspace. It may hold slashes, and no part of it may begin with a dot.
        schema: {type: string}
    get:
      operationId: downloadFile
      summary: Download a file
      responses:
        "200": {$ref: "#/components/responses/Bytes"}
        "206": {$ref: "#/components/responses/Bytes"}
        "400": {description: A malformed Range.}
        "401": {$ref: "#/components/responses/Refusal"}
        "403": {$ref: "#/components/responses/Refusal"}
        "404": {$ref: "#/components/responses/Refusal"}
        "416": {description: A Range beyond the file.}
        "503": {$ref: "#/components/responses/Refusal"}
    put:
      operationId: uploadFile
      summary: Upload a file
      requestBody:
        required: true
        description: The file's bytes, not a form.
        content:
          application/octet-stream: {}
      responses:
        "201": {description: Created.}
        "204": {description: Replaced.}
        "401": {$ref: "#/components/responses/Refusal"}
        "403": {$ref: "#/components/responses/Refusal"}
        "413": {$ref: "#/components/responses/Refusal"}
        "415": {$ref: "#/components/responses/Refusal"}
        "422": {$ref: "#/components/responses/Refusal"}
        "503": {$ref: "#/components/responses/Refusal"}
        "507": {$ref: "#/components/responses/Refusal"}
    delete:
      operationId: deleteFile
      summary: Delete a file
      responses:
        "204": {description: Deleted.}
        "401": {$ref: "#/components/responses/Refusal"}
        "403": {$ref: "#/components/responses/Refusal"}
        "404": {$ref: "#/components/responses/Refusal"}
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

  responses:
    Refusal:
      description: The request was turned away. The message names the cause and the cure.
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Refusal"}
    Bytes:
      description: The file, or the range asked for.
      content:
        "*/*": {}
    Health:
      description: 503 when there is a problem.
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Health"}

  schemas:
    Question:
      type: object
      required: [message]
      additionalProperties: false
      properties:
        message: {type: string, minLength: 1, description: Not blank.}
        session_id: {type: [string, "null"], format: uuid, description: Continues that conversation.}
        stream: {type: [boolean, "null"], default: true}

    Event:
      oneOf:
        - $ref: "#/components/schemas/SessionStart"
        - $ref: "#/components/schemas/TextDelta"
        - $ref: "#/components/schemas/ThinkingDelta"
        - $ref: "#/components/schemas/ToolUseStart"
        - $ref: "#/components/schemas/ToolResult"
        - $ref: "#/components/schemas/Retry"
        - $ref: "#/components/schemas/ArtifactUpdate"
        - $ref: "#/components/schemas/Complete"
        - $ref: "#/components/schemas/Error"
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
        tool_input: {type: object, description: Long strings in it are clipped.}
    ToolResult:
      description: A tool came back.
      type: object
      required: [type, tool_id, content, is_error]
      properties:
        type: {const: tool_result}
        tool_id: {type: string}
        content: {type: string, description: Clipped to 2000 characters and a note.}
        is_error: {type: boolean}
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
        kind: {enum: [image, markdown, file]}
        size: {type: integer, minimum: 0}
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
    Error:
      description: The turn failed. It has a session_id if it had begun.
      type: object
      required: [type, code, message]
      properties:
        type: {const: error}
        code:
          enum: [workspace_missing, model_auth, model_unavailable, model_error, max_steps, max_budget, timeout,
                 engine_failed, shutting_down]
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
          enum: [bad_json, unauthorized, forbidden, not_found, bad_method, session_busy, too_large, bad_upload, invalid,
                 internal_error, busy, shutting_down, workspace_missing, disk_full]
        message: {type: string}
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
      required: [version, problem, running, waiting, idle, sandbox]
      properties:
        version: {type: string}
        problem: {type: [string, "null"]}
        running: {type: integer}
        waiting: {type: integer}
        idle: {type: integer}
        sandbox: {type: boolean}
