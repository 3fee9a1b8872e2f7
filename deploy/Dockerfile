# From the repository's root: docker build -f deploy/Dockerfile -t gmdist .
# CUDA's libraries come with torch; the host supplies the driver. Triton needs a C compiler.
FROM python:3.11-slim
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY gmdist /src/gmdist
COPY flows /src/flows
RUN pip install --no-cache-dir -c /src/constraints.txt /src && useradd --create-home --uid 1000 gmdist

USER 1000
WORKDIR /home/gmdist
CMD ["gmdist", "--help"]
