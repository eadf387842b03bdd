import wasmtime

from kernelry_wasm.sandbox import Sandbox


def test_traps_do_not_go_through_mach_ports(monkeypatch):
    """A forked child loses them on macOS. Elsewhere the setting has no effect to observe."""
    chosen, setter = [], wasmtime.Config.macos_use_mach_ports.fset
    spy = property(fset=lambda config, on: chosen.append(on) or setter(config, on))
    monkeypatch.setattr(wasmtime.Config, "macos_use_mach_ports", spy)
    Sandbox()
    assert chosen == [False]
