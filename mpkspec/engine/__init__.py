"""Requests, their pages, and the steps that they share."""
