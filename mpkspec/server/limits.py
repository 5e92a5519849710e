"""What one request may ask of the server. docs/serving.md states each of these."""

BODY_BYTES = 8 << 20
BODY_S = 60  # for a body to arrive
NESTING = 64  # of a body's lists and objects
KEYS = 128  # of a request
MESSAGES = 4096  # also the parts of one message
TOKENIZED_CHARACTERS = 1_000_000  # by `/tokenize`; it takes some 250 bytes of memory for each
STOP_STRINGS = 32
CHOICES = 256  # of one request: its prompts times `n`
QUEUE = 1024  # sequences that wait beyond those that run, by default
DRAIN_S = 30  # for the requests in flight after SIGTERM, by default

KEY_VARIABLE = "MPKSPEC_API_KEY"
