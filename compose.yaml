# docs/deploy.md says how to make the two secret files.
services:
  analyst:
    build: .
    image: analyst-stream
    pull_policy: build # without this, `up` keeps the old image after an upgrade
    restart: unless-stopped
    ports:
      - 127.0.0.1:8000:8000
    environment:
      ANALYST_TOKEN_FILE: /run/secrets/token
      ANTHROPIC_API_KEY_FILE: /run/secrets/api_key
      ANALYST_DATABASE_URL_FILE: ${DATABASE_URL_FILE:+/run/secrets/database_url}
      ANALYST_SHUTDOWN_SECONDS: 50
    stop_grace_period: 60s # the shutdown, and time to put the engines away
    secrets:
      - token
      - api_key
      - database_url
    read_only: true
    volumes:
      - data:/data
      - /tmp # not a tmpfs, where the agent's drafts would count as memory
    tmpfs:
      - /home/analyst:uid=1000,gid=1000,size=16m
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    mem_limit: 4g # see "Sizing" in docs/performance.md
    memswap_limit: 4g # the same, so that a greedy script is killed and does not swap
    pids_limit: 4096 # threads count too
    logging: # by default Docker's log grows for ever
      driver: json-file
      options:
        max-size: 20m
        max-file: "5"

  # The sample data in PostgreSQL, made afresh at each start. docs/database.md says how to try it.
  database:
    profiles:
      - database
    image: ${DATABASE_IMAGE:-postgres:17}
    restart: unless-stopped
    environment:
      POSTGRES_DB: shop
      POSTGRES_PASSWORD_FILE: /run/secrets/database_url # docs/database-reader.sql gives it to the reader
      PGDATA: /scratch/data
    secrets:
      - database_url
    working_dir: /sample
    volumes:
      - ./docs/database.sql:/docker-entrypoint-initdb.d/1-tables.sql:ro
      - ./docs/database-reader.sql:/docker-entrypoint-initdb.d/2-reader.sql:ro
      - ./workspace:/sample:ro
    tmpfs:
      - /scratch:mode=755
    security_opt:
      - no-new-privileges:true
    mem_limit: 1g
    healthcheck: # over TCP, which is closed until the tables are loaded
      test: pg_isready --host 127.0.0.1 --username postgres
      interval: 2s
      retries: 30

secrets:
  token:
    file: .secrets/token
  api_key:
    file: .secrets/api_key
  database_url:
    file: ${DATABASE_URL_FILE:-/dev/null}

volumes:
  data:
