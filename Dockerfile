# perwatt itself, for the router: docker build -t perwatt:0.2.0 .
FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY src src
RUN python -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir .

FROM python:3.12-slim
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
# By number, so that Kubernetes can tell that it is not root.
USER 65534:65534
ENTRYPOINT ["perwatt"]
CMD ["--help"]
