"""A device with a graph compiler that takes everything but some kernels."""

from kernelry.engine.execution.scope import changed


def give_compiler(device, refuses=(), takes=None, declines=lambda graph: False):
    """Returns the list of the graphs that `device`, a mock `Npu`, compiles from now on."""
    graphs = []

    def compile(graph):
        if declines(graph):
            return None
        graphs.append(graph)

        def run(*handles):
            with changed(backend="reference", recorders=()):
                results = graph(*(device.buffers[handle] for handle in handles))
            return tuple(device.allocate(y.numpy()) for y in results)

        return run

    device.can_compile = lambda node: node.op not in refuses and (not takes or node.op in takes)
    device.compile = compile
    return graphs


def kernels_in(graphs):
    return [[node.op for node in graph.nodes] for graph in graphs]
