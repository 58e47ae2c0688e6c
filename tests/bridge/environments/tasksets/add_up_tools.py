import verifiers.v1 as vf


class Sums(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = None

    @vf.tool
    def calc(self, expression: str) -> str:
        """Does arithmetic."""
        return str(sum(map(int, expression.split("+"))) % 10)


if __name__ == "__main__":
    Sums.run()
