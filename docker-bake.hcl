# Every image that the locks allow. docs/building.md lists the groups, the tags and these variables.
#
#   docker buildx bake cpu                                       into the engine
#   REGISTRY=registry.example.com/team docker buildx bake all    into a registry

variable "REGISTRY" { default = "" }
variable "CACHE" { default = "" }
variable "PLATFORMS" { default = "linux/amd64" }
variable "CA_FILE" { default = "" }
variable "NETRC_FILE" { default = "" }

# Build arguments. One that is null keeps the Dockerfile's default.
variable "BASE_IMAGE" { default = null }
variable "EXTRAS" { default = null }
variable "GPU" { default = null }
variable "PYPI_INDEX" { default = null }
variable "DEBIAN_MIRROR" { default = null }
variable "DEBIAN_SECURITY_MIRROR" { default = null }
variable "TORCH_INDEX" { default = null }
variable "VLLM_INDEX" { default = null }
variable "GITHUB_MIRROR" { default = null }

# The locked releases. The first is the Dockerfiles' default.
variable "RELEASES" { default = ["0.36.0", "0.35.0", "0.33.0"] }

# Later releases than the `pypi` row's need triton-cpu.
variable "ROWS" {
  default = concat(
    [for each in RELEASES : { device = "cpu", release = each, sources = "upstream", latest = each == RELEASES[0] }],
    [{ device = "cpu", release = "0.33.0", sources = "pypi", latest = false }],
    [for each in RELEASES : { device = "cuda", release = each, sources = null, latest = each == RELEASES[0] }],
  )
}

variable "STAGES" { default = ["vllm-openai", "vllm-test", "vllm-dev"] }

function "tag" {
  params = [row]
  result = "${row.release}-${row.device}${row.sources == "pypi" ? "-pypi" : ""}"
}

function "id" {
  params = [stage, row]
  result = "${stage}-${replace(tag(row), ".", "_")}"
}

function "zstd" {
  params = []
  result = "compression=zstd,force-compression=true"
}

function "latest" {
  params = [device]
  result = flatten([for row in ROWS : [for stage in STAGES : id(stage, row)] if row.latest && row.device == device])
}

group "default" { targets = ["cpu", "cuda"] }
group "cpu" { targets = latest("cpu") }
group "cuda" { targets = latest("cuda") }

target "all" {
  matrix     = { stage = STAGES, row = ROWS }
  name       = id(stage, row)
  dockerfile = "docker/Dockerfile.${row.device}"
  target     = stage
  platforms  = row.sources == "pypi" ? ["linux/amd64"] : split(",", PLATFORMS)
  tags = [
    for suffix in compact([tag(row), row.latest ? row.device : ""]) :
    join("/", compact([REGISTRY, "${stage}:${suffix}"]))
  ]
  args = {
    RELEASE                = row.release
    SOURCES                = row.sources
    BASE_IMAGE             = BASE_IMAGE
    EXTRAS                 = EXTRAS
    GPU                    = row.device == "cuda" ? GPU : null
    PYPI_INDEX             = PYPI_INDEX
    DEBIAN_MIRROR          = DEBIAN_MIRROR
    DEBIAN_SECURITY_MIRROR = DEBIAN_SECURITY_MIRROR
    TORCH_INDEX            = TORCH_INDEX
    VLLM_INDEX             = VLLM_INDEX
    GITHUB_MIRROR          = GITHUB_MIRROR
  }
  secret = compact([
    CA_FILE == "" ? "" : "id=ca,\"src=${CA_FILE}\"",
    NETRC_FILE == "" ? "" : "id=netrc,\"src=${NETRC_FILE}\"",
  ])
  # Attestations would give a cached build a new digest.
  attest     = ["type=provenance,disabled=true"]
  output     = [REGISTRY == "" ? "type=docker" : "type=image,push=true,${zstd()},oci-mediatypes=true"]
  cache-from = CACHE == "" ? [] : ["type=registry,ref=${CACHE}:${id(stage, row)}"]
  cache-to   = CACHE == "" ? [] : ["type=registry,ref=${CACHE}:${id(stage, row)},mode=max,${zstd()}"]
}
