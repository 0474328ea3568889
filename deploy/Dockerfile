# From the repository's root: docker build -f deploy/Dockerfile -t acp-relay:0.3.0 .
FROM python:3.13-slim AS build
WORKDIR /src
RUN python3 -m venv --without-pip /opt/relay
COPY requirements.lock ./
RUN python3 -m pip --python /opt/relay/bin/python install --require-hashes -r requirements.lock
COPY pyproject.toml README.md LICENSE ./
COPY relay relay
RUN python3 -m pip --python /opt/relay/bin/python install --no-deps .

# There is no Redis in this image: give it one with RELAY_REDIS.
FROM python:3.13-slim
COPY --from=build /opt/relay /opt/relay
ENV PATH=/opt/relay/bin:$PATH RELAY_HOST=0.0.0.0
# A new Docker volume takes its owner from the folder that it is mounted on.
RUN install -d -o 10001 -g 10001 /var/lib/relay/archive
USER 10001:10001
EXPOSE 8750
ENTRYPOINT ["relay"]
CMD ["serve"]
