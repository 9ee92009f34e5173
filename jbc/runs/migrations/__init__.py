"""Convert saved runs of earlier formats to the current format, without changing any score."""
