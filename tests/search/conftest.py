import os
import pwd
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def postgres():
    """The URL of a server of our own, which listens only on a socket in a temporary folder."""
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb = installed[-1] if installed else shutil.which("initdb")
    if initdb is None:
        required = os.environ.get("TUNEKIT_TEST_POSTGRES") == "required"
        (pytest.fail if required else pytest.skip)("PostgreSQL is not installed")

    # Not under pytest's folder: another user cannot enter that, and a socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="tunekit-pg-") as folder:
        Path(folder, "password").write_text("hunter2@/")
        owner = {}
        if os.geteuid() == 0:
            # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            owner = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (folder, Path(folder, "password")):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)

        def run(program, *arguments):
            command = [Path(initdb).with_name(program), "-D", "data", *arguments]
            subprocess.run(command, cwd=folder, check=True, timeout=120, **owner)

        run("initdb", "-U", "tuner", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8", "-N")
        run("pg_ctl", "-l", "log", "-o", f"-k {folder} -c listen_addresses= -p 5432", "-w", "start")
        try:
            yield f"postgresql://tuner:hunter2%40%2F@/postgres?host={folder}&port=5432"
        finally:
            run("pg_ctl", "-m", "immediate", "stop")
