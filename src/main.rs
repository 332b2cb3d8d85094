fn main() -> std::process::ExitCode {
    tokenweir::run()
}
