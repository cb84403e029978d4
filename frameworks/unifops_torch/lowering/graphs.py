from torch.fx import GraphModule


def graph_modules(root: GraphModule) -> list[GraphModule]:
    """A graph, and the bodies of its loops and branches."""
    return [each for each in root.modules() if isinstance(each, GraphModule)]
