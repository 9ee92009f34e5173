"""Clinical covariates: numeric and categorical columns that a table supplies for each case."""
