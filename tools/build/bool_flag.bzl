"""A command-line switch for config_setting to read."""

bool_flag = rule(lambda _ctx: [], build_setting = config.bool(flag = True))
