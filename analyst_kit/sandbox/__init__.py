"""Runs one command in a sandbox, or not at all.

launch.py reads a policy, and has a back end start the command under a keeper. A back end is a
module with `start(policy, command)`, which gives the pid of the confined command. trial.py proves
that one works on this machine.

The launcher starts once for each command, so these modules import as little as they can.
"""
