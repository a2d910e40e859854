"""Compiles the archive that runtimes are sent once for a run, and not twice at each import."""

import _imp
import marshal
import os
import sys
import zipimport


def keep_in(folder):
    compile_source, archives = getattr(zipimport, "_compile_source", None), {}

    def look_up(path, source):
        archive, _, member = path.partition(".pyz/")
        name = os.path.basename(archive)  # It follows from the archive's contents.
        if not (member and name.startswith("colab-persist-")):
            return compile_source(path, source)
        if name not in archives:
            file = f"{folder}/{name}.{sys.implementation.cache_tag}"
            if not os.path.exists(file):
                _compile_all(f"{archive}.pyz", file)
            with open(file, "rb") as kept:
                archives[name] = marshal.loads(kept.read())
        code = marshal.loads(archives[name][member])
        _imp._fix_co_filename(code, path)
        return code

    zipimport._compile_source = look_up


def _compile_all(archive, file):
    """All at once, since a later import may come in a process that must not write."""
    import zipfile

    with zipfile.ZipFile(archive) as bundle:
        compiled = {
            member: marshal.dumps(compile(bundle.read(member), member, "exec", dont_inherit=True))
            for member in bundle.namelist()
            if member.endswith(".py")
        }
    with open(draft := f"{file}.{os.getpid()}", "wb") as kept:
        marshal.dump(compiled, kept)
    os.replace(draft, file)
