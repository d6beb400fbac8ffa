from enum import Enum

from .. import NEXT

if NEXT:
    SubmitterOptionsEnum = Enum("SubmitterOptionsEnum", "RETRIEVE INTERRUPT_JOB RESUME_JOB EDIT_TASKS")

    def SubmitterOptions(*options):
        return set(options)

    class BaseSubmittedJob:
        def __init__(self, jobId, submitter):
            self.jid = jobId

    class BaseSubmitter:
        def __init__(self, parent=None):
            self.name = self._name

else:

    class BaseSubmitter:
        def __init__(self, name, parent=None):
            self.name = name
