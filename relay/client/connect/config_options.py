"""The options that the editor shows for a session, such as its model and its mode."""

from relay.protocol import options
from relay.protocol.conversation.items import Object
from relay.protocol.options import Config


class ConfigOptions:
    """The options that the pool offers, with the session's present values."""

    def __init__(self, offered: list[Object], *, takes_booleans: bool) -> None:
        self.options = [
            each for each in options.listed(offered) if takes_booleans or each["type"] == "select"
        ]

    def response(self) -> Object:
        """Editors build their pickers from these fields. Some know only `modes` and `models`."""
        older = {
            f"{kind}s": options.to_legacy(kind, option)
            for kind in ("mode", "model")
            if (option := options.of_category(self.options, kind))
        }
        return {"configOptions": self.options, **older} if self.options else {}

    def on_update(self, update: Object) -> list[Object]:
        values = options.current(options.listed(update.get("configOptions")))
        mode = options.of_category(self.options, "mode")
        if mode and isinstance(update.get("currentModeId"), str):
            values[mode["id"]] = update["currentModeId"]
        return self.choose(values)

    def choose(self, values: Config) -> list[Object]:
        """Set the values, and return the updates that notify the editor of the change."""
        before = self.options
        self.options = [options.chosen(o, values[o["id"]]) if o["id"] in values else o for o in before]
        if self.options == before:
            return []
        updates: list[Object] = [{"sessionUpdate": "config_option_update", "configOptions": self.options}]
        if (mode := options.of_category(self.options, "mode")) and mode not in before:
            updates.append({"sessionUpdate": "current_mode_update", "currentModeId": mode["currentValue"]})
        return updates
