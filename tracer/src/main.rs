fn main() -> std::process::ExitCode {
    webhook_tracer::run()
}
