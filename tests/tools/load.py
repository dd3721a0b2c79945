"""`make load`: locust against the real service and the offline model. Arguments are passed on to locust."""

import subprocess
import sys

from tests.support.lab import open_lab
from tests.support.offline import BIN, PROJECT

REPORT = PROJECT / "load-report.html"


def locust(lab, url, *flags, **options):
    command = [BIN / "locust", "--locustfile", PROJECT / "tests/tools/locustfile.py", "--headless", "--only-summary"]
    return subprocess.run([*command, "--host", url, *flags], env=lab.environment(), **options)


def main():
    with open_lab() as lab:
        server = lab.start()
        flags = ["--users=12", "--spawn-rate=1", "--run-time=45s", "--stop-timeout=20", f"--html={REPORT}"]
        done = locust(lab, server.url, *flags, *sys.argv[1:])
    print(f"Report: {REPORT}")
    return done.returncode


if __name__ == "__main__":
    sys.exit(main())
