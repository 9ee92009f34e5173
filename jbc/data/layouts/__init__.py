"""Infer which path component or table column contains the label, the patient and the split."""
