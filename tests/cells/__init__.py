"""Tests that need MindSpore."""
