"""Check that a wheel holds exactly the package's files, and claims no other top-level name."""

import subprocess
import sys
import zipfile

tracked = subprocess.check_output(["git", "ls-files", "tunekit", "kernels"], text=True).split()
expected = {f"tunekit/{name}" if name.startswith("kernels/") else name for name in tracked}
expected.remove("tunekit/kernels")
found = {name for name in zipfile.ZipFile(sys.argv[1]).namelist() if ".dist-info/" not in name}
if found != expected:
    sys.exit(f"missing: {sorted(expected - found)}\nunexpected: {sorted(found - expected)}")
print(f"The wheel holds the {len(found)} files that it should.")
