from support.command_line import kernelry  # noqa: F401 - a fixture
