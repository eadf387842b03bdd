# The manual as a site: `tox -e docs`. docs/site/hooks.py adds the pages that are not in docs/.
site_name: kernelry
site_dir: build/site
use_directory_urls: false # so that it opens from the disk, with no server
hooks: [docs/site/hooks.py]
exclude_docs: /site/

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false # it would be fetched by each reader; Pygments colours the code instead
  navigation_depth: 2
markdown_extensions:
  - codehilite: { guess_lang: false, noclasses: true, nobackground: true }
  - toc: { permalink: true }
extra_css: [site.css]

nav:
  - Start: index.md
  - Computing:
      - computing.md
      - array-api.md
      - gradients.md
      - loops.md
      - transforms.md
      - backends.md
      - from-tfjs.md
  - Deploying:
      - models.md
      - onnx.md
      - tfjs.md
      - lengths.md
      - decoding.md
      - quantization.md
      - classical-models.md
      - serving.md
      - export.md
  - New hardware:
      - tutorial.md
      - stages.md
      - writing-a-backend.md
      - optimizer.md
      - regions.md
  - Reference:
      - command-line.md
      - cpu.md
      - gpu.md
      - wasm.md
      - kernels.md
      - platforms.md
      - accuracy.md
      - performance.md
      - glossary.md
  - Contributing:
      - contributing.md
      - architecture.md
      - compiler.md
