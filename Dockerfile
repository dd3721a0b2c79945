ARG BASE=debian:12-slim
FROM ${BASE}

# tini reaps the zombies that a sandbox leaves to PID 1. The second row is for the agent's commands.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends \
      bubblewrap ca-certificates python3 python3-venv tini \
      bzip2 file fonts-wqy-microhei jq poppler-utils sqlite3 unzip xz-utils zip \
 && apt-get clean \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 1000 --create-home --shell /bin/bash analyst \
 && install -d -o analyst -g analyst /data

# The libraries have a layer of their own, so that a change of code does not install them again.
# Their own tests, and what only a compiler reads, go in the same step: a later one would free no space.
COPY pyproject.toml constraints.txt /opt/source/
RUN cd /opt/source \
 && python3 -c 'import sys, tomllib; project = tomllib.load(sys.stdin.buffer)["project"]; \
print(*project["dependencies"], *project["optional-dependencies"]["analysis"], sep="\n")' <pyproject.toml >libraries.txt \
 && python3 -m venv /opt/venv \
 && /opt/venv/bin/pip install --no-cache-dir --constraint constraints.txt --requirement libraries.txt \
 && /opt/venv/bin/pip uninstall --yes setuptools \
 && cd /opt/venv/lib/python3*/site-packages \
 && trimmed="fontTools lxml matplotlib mpl_toolkits numpy pandas pyarrow scipy statsmodels" \
 && find $trimmed -type d -name tests -prune -exec rm -r {} + \
 && find $trimmed -type f -regextype posix-extended -regex '.*\.(a|c|cc|cpp|h|pxd|pxi|pyx)' -delete
# Chinese, Japanese and Korean labels. In matplotlib's defaults, so that an operator's own style keeps the fallback.
RUN defaults=$(echo /opt/venv/lib/python3*/site-packages/matplotlib/mpl-data/matplotlibrc) \
 && sed -i 's/^#font.family: .*/#font.family: sans-serif, WenQuanYi Micro Hei/' "$defaults" \
 && grep -q WenQuanYi "$defaults"
COPY workspace/products.csv workspace/sales.csv workspace/stores.csv /opt/sample/

COPY README.md service.py translator.py /opt/source/
COPY analyst_kit /opt/source/analyst_kit
RUN /opt/venv/bin/pip install --no-cache-dir --no-deps /opt/source

ENV PATH=/opt/venv/bin:$PATH LANG=C.UTF-8 ANALYST_WORKSPACE=/data/workspace CLAUDE_CONFIG_DIR=/data/claude
USER 1000:1000
WORKDIR /data
VOLUME /data
EXPOSE 8000
# It asks every second in the container's first 15 s (from Docker 25, every 5 s until it passes), and every 15 s after.
# Docker before 25 refuses --start-interval, so the check slows down by waiting.
# The 22nd field of stat is when the process began, in hundredths.
HEALTHCHECK --interval=1s --timeout=19s --start-period=15s CMD ["python", "-I", "-c", "import http.client, time; \
began = int(open('/proc/1/stat').read().split()[21]) / 100; \
age = time.clock_gettime(time.CLOCK_BOOTTIME) - began; \
time.sleep(0 if age < 15 else 14); \
service = http.client.HTTPConnection('127.0.0.1', 8000); \
service.request('GET', '/healthz'); \
exit(service.getresponse().status != 200)"]

# The sample data is copied here and not into the image's /data, so that a bind mount gets it too.
ENTRYPOINT ["tini", "--", "sh", "-c", "[ -e /data/workspace ] || { mkdir -p /data/workspace && cp /opt/sample/* /data/workspace; } && exec analyst-stream --host 0.0.0.0 \"$@\"", "sh"]
