"""Turn a module into an offloaded one (install.py), with values from RAM, a checkpoint or a library's folder."""
