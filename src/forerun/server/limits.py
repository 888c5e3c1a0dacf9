"""What one request may ask for, beyond the limits of `SamplingParams`."""

MAX_HEAD_BYTES = 2**16
MAX_BODY_BYTES = 16 * 2**20
# Parsing holds the GIL for a time that grows with the count of values, not of bytes.
MAX_BODY_COMMAS = 2**20
MAX_BODY_OPENINGS = 2**18  # lists, objects and keys, which cost more than numbers
MAX_BODY_DEPTH = 64
MAX_MESSAGES = 2**14
MAX_TOOLS = 512
MAX_TOKENIZED_CHARACTERS = 2**21
MAX_SEQUENCES = 1024  # prompts times n
MAX_TOP_LOGPROBS = 100
MAX_LOGPROB_BYTES = 500 * 10**6  # held for one reply, until it is sent

KEEP_ALIVE_SECONDS = 5.0  # the longest that a stream is silent
# How long a client may take over its headers, send nothing of its body, or read nothing.
PATIENCE_SECONDS = 120.0
# How long in all a client may keep a server that is stopping, by sending or reading slowly.
SHUTDOWN_SECONDS = 5.0
