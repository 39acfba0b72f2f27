"""The servers that benchmarks read from and write to, on the loopback interface.

They share their cores with the client under test, so they do as little as they can: bodies go out
by `sendfile`, and uploads are reduced to a checksum as they arrive. `gcs_emulator` is the faithful
server, and this is the cheap one.
"""
