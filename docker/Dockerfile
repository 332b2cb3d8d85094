# docker build -f docker/Dockerfile -t tokenweir .
# docker run -p 8080:8080 -v audit:/home/nonroot tokenweir serve --listen 0.0.0.0:8080 --backend http://gpu-1:8000
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked

FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /src/target/release/tokenweir /usr/local/bin/
WORKDIR /home/nonroot
EXPOSE 8080 8081
ENTRYPOINT ["tokenweir"]
