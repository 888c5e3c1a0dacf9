"""The options of vLLM, FastDeploy and llama.cpp.

Each is honoured if it can be, accepted with a notice if it changes nothing here, and otherwise
refused with what to use in its place.
"""
