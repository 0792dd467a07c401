name: Something went wrong
description: An error, a wrong value, or a run that is too slow or over its budget.
body:
  - type: textarea
    id: what
    attributes:
      label: What did you run, and what happened?
      description: Give the command, the model and the size of the input. Does it also happen without fullres?
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: Output of `fullres doctor --json`
      description: Run it where you train. It has the versions, the GPU and a few checks. If it fails, paste its error.
      render: json
    validations:
      required: true
  - type: textarea
    id: log
    attributes:
      label: The full error, or fullres's summary
      render: text
  - type: textarea
    id: more
    attributes:
      label: Attachments
      description: >-
        For a wrong value, the output of `fullres verify train.py`. For a slow run, the file from
        `fullres run --report run.json train.py`, which holds paths and lines of your code.
