FROM python:3.12-bookworm AS build
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM python:3.12-slim-bookworm
RUN --mount=from=build,source=/wheels,target=/wheels pip install --no-cache-dir /wheels/*.whl
RUN useradd --create-home forerun && install -d -o forerun /models
USER forerun
ENV HF_HOME=/models
VOLUME /models
EXPOSE 8000
ENTRYPOINT ["forerun"]
