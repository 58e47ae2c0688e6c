import verifiers.v1 as vf


class Facts(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "facts"

    @vf.tool
    def code(self, door: int) -> str:
        """The code of a door."""
        return str(4200 // door)


if __name__ == "__main__":
    Facts.run()
