"""Planning products: rules, costs and schedules."""
