import argparse
from pathlib import Path

from examples.sommelier.model import real_model

from .app import create_app


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m examples.flask_chat",
        description="Serve a wine shop's chat on 127.0.0.1.",
        epilog="A stand-in plays the model, unless OPENAI_MODEL and OPENAI_BASE_URL or OPENAI_API_KEY are set.",
    )
    parser.add_argument("port", nargs="?", type=int, default=5000, help="default: %(default)s")
    parser.add_argument(
        "--data",
        type=Path,
        default=Path(__file__).parents[2] / ".cache" / "flask_chat",
        help="the folder for chats, stock and orders; delete it to begin anew (default: %(default)s)",
    )
    options = parser.parse_args()
    if not 0 <= options.port <= 65535:
        parser.error("a port is a number from 0 to 65535")
    llm = real_model()
    print(f"Data: {options.data}", flush=True)
    try:
        app = create_app(llm, options.data)
    except OSError as error:
        parser.error(f"cannot keep data in {options.data}: {error}")
    app.run("127.0.0.1", options.port)


if __name__ == "__main__":
    main()
