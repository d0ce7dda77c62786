from tests.support import assert_clean, run_child, run_python

WITHOUT_POSIX = """
    import ctypes, importlib, mmap, os, pkgutil, random, signal, sys
    from unittest.mock import MagicMock
    import torch
    import aimdo

    names = [module.name for module in pkgutil.walk_packages(aimdo.__path__, "aimdo.")]
    names.remove("aimdo.__main__")
    for name in names:  # other packages choose their platform for themselves, so they come in first
        importlib.import_module(name)

    for name in "fcntl", "grp", "posix", "pty", "pwd", "resource", "termios", "tty", "msvcrt", "winreg":
        sys.modules[name] = None
    for module, beginnings in {
        os: ("pread", "pwrite", "fork", "register_at_fork", "sched_", "sysconf", "confstr", "posix_", "getuid",
             "uname", "mkfifo", "memfd_", "RTLD_", "O_CLOEXEC", "O_DIRECT", "O_NONBLOCK"),
        mmap: ("PROT_", "MAP_", "MADV_"),
        signal: ("pthread_", "setitimer", "alarm", "SIGALRM", "SIGBUS", "SIGHUP", "SIGKILL", "SIGPIPE", "SIGUSR"),
    }.items():
        for name in [name for name in vars(module) if name.startswith(beginnings)]:
            delattr(module, name)
    ctypes.CDLL = type("CDLL", (), {"__init__": lambda *args, **kwargs: sys.exit("an import loaded a library")})
    torch.library = MagicMock()  # torch takes each operator only once

    for order in names, names[::-1], *(random.Random(seed).sample(names, len(names)) for seed in range(2)):
        for name in "aimdo", *names:
            del sys.modules[name]
        for name in order:
            importlib.import_module(name)
    print("aimdo.backends.platforms.posix" in names)
"""


def test_every_module_imports_in_any_order_without_what_only_posix_has():
    assert_clean(run_child(WITHOUT_POSIX), "True")


def test_whatever_must_precede_torch_does_not_import_it(tmp_path):
    (tmp_path / "main.py").write_text("""if True:
        import sys
        import aimdo.registry
        from comfy_aimdo import control, host_buffer, model_mmap, model_vbar, vram_buffer
        control.init()
        print("torch" in sys.modules)
    """)
    assert_clean(run_python("-m", "aimdo", "run", tmp_path / "main.py"), "False")
