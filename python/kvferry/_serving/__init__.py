"""What a connector needs in any serving framework. Nothing here imports one.

Each request's cache is one stream of the engine. A framework's scheduler keeps a
`PrefillScheduler` and a `DecodeScheduler`, which do no I/O. Each step they send `StepMetadata` to
every worker's `Sender` and `Receiver`, and get `Reports` back.
"""
