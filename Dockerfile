# An image of `corral serve` for the CPU. docs/install.md says how to run it.
FROM python:3.12-bookworm AS build
WORKDIR /source
COPY . .
RUN make dist

FROM python:3.12-slim-bookworm
RUN --mount=from=build,source=/source/dist,target=/dist \
    pip install --no-cache-dir /dist/*.whl \
    && useradd --uid 1000 --create-home corral \
    && install --directory --owner corral /data
USER 1000
ENV CORRAL_HOME=/data CORRAL_HOST=0.0.0.0
VOLUME /data
EXPOSE 8080
ENTRYPOINT ["corral"]
CMD ["serve"]
