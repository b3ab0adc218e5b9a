"""The folders that we write, and the model inside one."""
