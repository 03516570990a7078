def pytest_addoption(parser):
    parser.addoption(
        "--rewrite-output", action="store_true", help="put real output into the manual where it is missing or differs"
    )
