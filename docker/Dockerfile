# docker build -f docker/Dockerfile -t tokenweir .
# docker run -p 8080:8080 -v audit:/home/nonroot tokenweir serve --listen 0.0.0.0:8080 --backend http://gpu-1:8000
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
# The caches spare a rebuild the dependencies.
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo install --locked --profile dist --path . --root /out

# The same Debian as above, for its glibc.
FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /out/bin/tokenweir /usr/local/bin/
COPY LICENSE /usr/share/doc/tokenweir/
# A number, since Kubernetes cannot check runAsNonRoot against a name.
USER 65532:65532
# It belongs to that user, and so does a new volume that is mounted here.
WORKDIR /home/nonroot
EXPOSE 8080 8081
ENTRYPOINT ["tokenweir"]
