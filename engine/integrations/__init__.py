"""Other tools driving the engine. Each needs its extra, and nothing else imports them unasked."""
