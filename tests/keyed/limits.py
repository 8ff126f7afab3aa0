"""A task that a test runs on a server."""

import resource

import psutil


def leave_200_mib(_store):
    limit = psutil.Process().memory_info().data + 200 * 2**20
    resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.getrlimit(resource.RLIMIT_DATA)[1]))
