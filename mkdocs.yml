site_name: fullres
site_description: Train unedited PyTorch and TensorFlow code at full resolution, inside a memory budget.
site_dir: build/site
strict: true

nav:
  - Install and first run: index.md
  - Choosing a budget: budget.md
  - TensorFlow and Keras: tensorflow.md
  - Slides and volumes: files.md
  - Your tool:
      - Lightning, MONAI and other trainers: trainers.md
      - Cellpose: cellpose.md
      - StarDist and CARE: stardist.md
      - DeepLabCut: deeplabcut.md
      - DANNCE: dannce.md
      - nnU-Net: nnunet.md
      - Ultralytics YOLO: ultralytics.md
      - Detectron2: detectron2.md
      - Faster R-CNN: faster-rcnn.md
      - PSPNet: pspnet.md
      - Segment Anything: sam.md
      - DINOv2 with LoRA: dinov2.md
      - Stable Diffusion and upscaling: stable-diffusion.md
      - Clusters and containers: clusters.md
  - Commands:
      - run, demo and doctor: command.md
      - estimate: estimate.md
      - verify: verify.md
      - explain: explain.md
      - Reports: reports.md
  - Troubleshooting: troubleshooting.md
  - Reference:
      - Using fullres from Python: python.md
      - API: api.md
      - Promises and limits: limits.md
      - GPUs: gpu.md
      - Models: models.md
      - Performance: performance.md
  - Internals:
      - Architecture: architecture.md
      - Testing: testing.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false # The pages then need no network.

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
