"""Handles parameters that C++ or compiled code reads, where no guard can make a read wait."""
