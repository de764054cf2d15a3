"""Why nodes stay, why pods wait, and what budgets allow."""
