from kenian_client.cli import main

main()
