"""An import pass from outside the package: Abs as a Max."""

from htpflow.model.passes.rule import Rule, any_node


class AbsAsMax(Rule):
    def patterns(self):
        return any_node("Abs")

    def rewrite(self, op, node):
        return [op.Max(node.inputs[0], op.Neg(node.inputs[0]))]


run = AbsAsMax.run
