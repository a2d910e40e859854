"""The projects on this runtime: workspaces, kernels, variables and packages."""
