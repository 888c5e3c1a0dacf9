"""Forerun runs large language models with exact speculative decoding."""
