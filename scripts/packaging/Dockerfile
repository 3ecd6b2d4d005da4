# An image with the conda package. From the checkout, after `scripts/package conda FLAVOUR`:
#   docker build -f scripts/packaging/Dockerfile --build-arg FLAVOUR=cuda -t conclave build/packages
ARG INSTALLER=mambaorg/micromamba:2
ARG BASE=debian:12-slim

FROM ${INSTALLER} AS installer
ARG FLAVOUR=cuda
USER root
COPY . /channel
# The override lets the CUDA variant install where the image is built, which has no GPU.
RUN CONDA_OVERRIDE_CUDA=13.0 micromamba create --yes --prefix /opt/conclave --override-channels \
    --channel /channel --channel conda-forge "conclave=*=${FLAVOUR}_*"

FROM ${BASE}
COPY --from=installer /opt/conclave /opt/conclave
# NVIDIA's container runtime reads the last two, and supplies the host's driver.
ENV PATH=/opt/conclave/bin:$PATH NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# This PMIx has no munge, and would warn of that under a Slurm that offers it.
ENV PMIX_MCA_psec=^munge
CMD ["conclave", "--help"]
